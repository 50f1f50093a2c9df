"""What keeps a run alive and sound: spikes, rollbacks, stop requests, stalls and slow ranks."""
