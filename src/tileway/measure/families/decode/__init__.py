"""What `routes`, `smoke` and `bench` run for decode attention."""
