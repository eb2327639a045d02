"""What `routes`, `smoke` and `bench` run for VDN's window attention."""
