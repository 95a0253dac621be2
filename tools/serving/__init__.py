"""The two servers. Both put their requests to one `Service`."""
