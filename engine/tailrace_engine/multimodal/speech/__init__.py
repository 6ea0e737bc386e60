"""Speech to text with Whisper: audio is decoded in windows, whose outputs are joined in a transcript."""
