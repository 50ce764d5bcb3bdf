"""The APIs that clients speak. Each turns its body into a neutral request, and reply events into its own."""
