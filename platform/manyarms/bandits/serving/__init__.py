"""The HTTP service over a `LiveBandit`. It needs the extra `serve`."""
