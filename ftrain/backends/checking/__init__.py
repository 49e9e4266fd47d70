"""The self-check, which compares each fast kernel with its plain definition on the device that will run it."""
