"""The messages, and their encoding as the fields of stream entries. Nothing here touches Redis."""
