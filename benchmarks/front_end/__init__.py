"""What a token, a request and a chat's next turn cost in CPU time, here and in another checkout."""
