"""Check training as it runs. Each package imports only those before it, in the order of docs/how-it-works.md."""
