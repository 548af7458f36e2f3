# Runs one campaign in many pods, within Kubernetes' "restricted" security standard. Set the image, the arguments
# and the number of pods, then:
#
#   kubectl create secret generic ptfuzz-store \
#       --from-literal=AWS_ACCESS_KEY_ID=… --from-literal=AWS_SECRET_ACCESS_KEY=… --from-literal=AWS_REGION=…
#   kubectl apply -f deploy/job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: ptfuzz
spec:
  parallelism: 8
  completions: 8
  backoffLimit: 8
  podFailurePolicy:
    rules:
      # Pre-emption is no failure: another pod takes over from the store.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      restartPolicy: Never
      # The last upload takes up to 20 seconds.
      terminationGracePeriodSeconds: 30
      # The target can read every file in the pod, so credentials come as variables, which ptfuzz wipes.
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        # It allows ptrace and Landlock, which is all that ptfuzz needs.
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: ptfuzz
          # Holds ptfuzz, the target, the seeds and ca-certificates.
          image: registry.example/my-target:1
          command: [ptfuzz]
          # Keep --rss-limit well below the memory limit, so that a greedy run ends before the pod does.
          args: [--sync, "s3://my-bucket/my-target", -o, /work/out, -i, /seeds, -V, "43200",
                 --rss-limit, "1024", --, /usr/bin/my-target, "@@"]
          workingDir: /work
          env:
            - { name: HOME, value: /work }
            - { name: TMPDIR, value: /work }
          envFrom:
            - secretRef:
                name: ptfuzz-store
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: scratch, mountPath: /dev/shm }
      volumes:
        - name: work
          emptyDir: {}
        # The target's scratch space, which may grow past the default 64 MiB.
        - name: scratch
          emptyDir: { medium: Memory, sizeLimit: 512Mi }
