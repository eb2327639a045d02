"""What `routes`, `smoke` and `bench` run for speculative drafting."""
