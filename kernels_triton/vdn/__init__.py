"""VDN's linear branch and its stages."""
