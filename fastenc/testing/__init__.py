"""Checks that need no GPU, for `fastenc verify` and the tests. Nothing else imports this package."""
