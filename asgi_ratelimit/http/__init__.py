"""The life of one request: admission, headers, refusal and settling, under ASGI and WSGI."""
