"""What `routes`, `smoke` and `bench` run for dense attention, in full precision and in 8 bits."""
