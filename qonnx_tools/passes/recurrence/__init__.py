"""Bringing every form of recurrence to one `Scan`, whose body is the cell in primitive operators."""
