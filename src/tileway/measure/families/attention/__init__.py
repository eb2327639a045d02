"""What `routes`, `smoke` and `bench` run for `attention`: dense and sparse, in full precision and in 8 bits."""
