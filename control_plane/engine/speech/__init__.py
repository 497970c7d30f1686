"""Speech to text: audio decoding, and Whisper's decoder."""
