"""The commands. They import lazily, so that none pays for libraries that it does not use."""
