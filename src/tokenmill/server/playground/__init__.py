"""A chat page for browsers. It is static, and uses the same routes as any client."""
