"""What the `dfpd study` command does."""
