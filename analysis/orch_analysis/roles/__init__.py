"""Jobs with several roles, and servers: who works when, and who waits for whom."""
