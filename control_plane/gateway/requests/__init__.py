"""Requests and answers, free of any protocol."""
