"""Carries an answer from the session to its client, for any API."""
