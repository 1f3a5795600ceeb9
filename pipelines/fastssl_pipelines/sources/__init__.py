"""Lists and reads the directories, archives and in-memory data that can be prepared."""
