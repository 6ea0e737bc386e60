"""How to reach Redis: keys, connections, retries and Lua scripts."""
