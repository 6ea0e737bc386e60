"""The Python client. `async_client` is the entry point, over `submit` and `read`."""
