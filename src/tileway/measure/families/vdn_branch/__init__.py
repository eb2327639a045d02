"""What `routes`, `smoke` and `bench` run for VDN's linear branch."""
