"""The engine on Hopper."""
