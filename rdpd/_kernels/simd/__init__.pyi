from typing import Any

AVAILABLE: list[str]
INSTRUCTION_SET: str

def __getattr__(name: str) -> Any: ...
