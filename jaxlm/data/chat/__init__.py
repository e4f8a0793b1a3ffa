"""Conversations: from a record to packed rows in which only the assistant trains."""
