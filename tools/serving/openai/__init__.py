"""OpenAI's dialects: chats, completions and responses, with vLLM's additions."""
