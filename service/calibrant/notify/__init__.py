"""Webhooks: receiver configuration, payload formats and single delivery attempts."""
