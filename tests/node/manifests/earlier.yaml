# Started before the agent is installed. Like a long-running client, it reads its CA only once.
apiVersion: v1
kind: Pod
metadata: {name: earlier}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: earlier
      image: localhost/kubectl:lab
      command:
        - sh
        - -c
        - cp /var/run/secrets/kubernetes.io/serviceaccount/ca.crt /tmp && exec sleep 2147483647
