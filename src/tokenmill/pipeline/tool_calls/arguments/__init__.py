"""The ways of writing a call's arguments. Each is a grammar, a reader and a writer."""
