"""The host's part of decoding on a GPU that holds the requests and runs their steps by itself."""
