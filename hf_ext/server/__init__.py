"""OpenAI's HTTP API over a loaded model. It only translates to and from our own."""
