"""Text generation with language models. docs/generation.md describes these names."""

from tilewright.llm.generation import Generation
from tilewright.llm.model import Chat, Model, load
from tilewright.llm.sequence import Sequence

__all__ = ["Chat", "Generation", "Model", "Sequence", "load"]
