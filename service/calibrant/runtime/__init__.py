"""Runs monitors on a journal: queues their requests, fires their timers, sends their notices."""
