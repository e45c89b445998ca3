# Started before the agent is installed. Like a long-running client, it reads its CA only once.
apiVersion: v1
kind: Pod
metadata: {name: elder}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: elder
      image: localhost/kubectl:lab
      command:
        - sh
        - -c
        - cp /var/run/secrets/kubernetes.io/serviceaccount/ca.crt /tmp && exec sleep 2147483647
