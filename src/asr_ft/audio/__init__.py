"""Audio decoding, encoding, augmentation effects and voice activity detection (VAD), on mono float32 samples."""
