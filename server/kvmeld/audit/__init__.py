"""Audits: does the receiver really use the message?"""
