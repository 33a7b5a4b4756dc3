# What a Windows build needs besides.
