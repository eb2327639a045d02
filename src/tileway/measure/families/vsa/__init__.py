"""What `routes`, `smoke` and `bench` run for video sparse attention."""
