"""Dispatch and combine between ranks that can reach each other's memory."""
