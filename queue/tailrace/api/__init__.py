"""Translate between the bodies of HTTP APIs and Tailrace's requests. Nothing here touches Redis or a socket.

    call = parse_call("/v1/chat/completions", body)
    results = [await client.generate(request) for request in call.requests]
    response = call.respond(results, call_id, created)

Each endpoint is one module with a subclass of `call.Call`, and one line in the table in `endpoints.py`.
"""
