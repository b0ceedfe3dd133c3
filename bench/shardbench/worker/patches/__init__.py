"""Every patch to a third-party library, in files named after the library."""
