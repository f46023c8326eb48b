# The volume for rayjob.yaml's run folders. It has a file of its own, so that deleting the job leaves it.
# Deleting this one deletes the results.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: manyarms
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
