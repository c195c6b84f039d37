"""The shared components of decoder-only ASR models: packing collator, training kernels, KV cache and runner.

A family subclasses SpeechLLMSpec and SpeechLLM. It supplies its frozen features, projector, prompt format and parser.
"""
