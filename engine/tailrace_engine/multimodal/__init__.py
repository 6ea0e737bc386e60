"""Images and audio as model inputs."""
