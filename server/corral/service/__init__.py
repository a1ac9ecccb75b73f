"""Running requests. Every API dialect calls this, and nothing below it knows of HTTP."""
