"""What `routes`, `smoke` and `bench` run for 4-bit attention."""
