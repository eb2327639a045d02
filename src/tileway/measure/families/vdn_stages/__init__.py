"""What `routes`, `smoke` and `bench` run for the stages of VDN's linear branch."""
