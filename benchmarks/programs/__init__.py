"""The programs that the parts run in fresh processes. Each prints one line of JSON."""
