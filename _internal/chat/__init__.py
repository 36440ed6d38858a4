"""Which of a text's tokens are targets. chat/ offers this to users."""
